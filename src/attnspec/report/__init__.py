"""What an audit found, and the forms in which people and programs read it."""
