"""Points a finding at lines of the subject's source."""
