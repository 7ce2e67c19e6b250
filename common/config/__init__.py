"""The configuration file: one TOML document, one module for each section."""
