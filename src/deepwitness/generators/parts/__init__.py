"""The searches and building blocks that several generators share."""
