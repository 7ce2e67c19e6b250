"""Schema migrations, which run whenever a store is opened."""
