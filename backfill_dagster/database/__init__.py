"""Everything that knows SQL or which server it talks to."""
