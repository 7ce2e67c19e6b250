"""Reads `sacct` history: text becomes cells, cells become typed rows, rows become attempts."""
