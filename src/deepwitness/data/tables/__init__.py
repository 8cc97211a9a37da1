"""Reading tables as people save them, or refusing them with the cause.

`formats` opens a file or a data frame as a `Sheet` of cells. A first pass (`profiles`) finds out
what each column holds, and a second (`encoder`) turns the cells into the model's features.
"""
