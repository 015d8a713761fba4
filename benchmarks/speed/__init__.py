"""Times each kind of subject through the command, the Python API and pytest, and checks the speed targets."""
