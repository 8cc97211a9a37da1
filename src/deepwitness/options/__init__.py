"""The options of every command. Each is declared once, and importing them loads no PyTorch."""
