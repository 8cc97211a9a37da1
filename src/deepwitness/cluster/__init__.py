"""Running work on a Dask cluster. Dask is imported only when a cluster is asked for."""
