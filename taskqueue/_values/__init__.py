"""Plain records that pass between the layers, and the errors. Most of them are public."""
