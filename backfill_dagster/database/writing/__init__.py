"""The session that the user's code gets, and the saving of what it changes."""
