"""Reading the boxes and masks of pictures, and matching their classes to a model's outputs."""
