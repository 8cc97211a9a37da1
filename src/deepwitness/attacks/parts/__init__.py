"""The objects that an attack is handed, and the steps that several attacks share."""
