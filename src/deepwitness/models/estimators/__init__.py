"""Estimators and pipelines of scikit-learn, which are tested as black boxes."""
