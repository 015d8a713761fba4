"""A file for each clause of `spec/sites.md`. Each check raises if a site breaks it."""
