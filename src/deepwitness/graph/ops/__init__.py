"""The operators of the graph, in one file per family. `base.Op` lists what each can do."""
