"""The user's collection: its key, its count and its windows."""
