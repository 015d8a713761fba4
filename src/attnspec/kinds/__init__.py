"""The kinds of subject that attnspec brings. Each registers itself in the entry points `attnspec.kinds`."""
