"""What every kind of subject shares: clauses, laws, cases, limits and comparison."""
