"""Pages and plots, drawn from results alone."""
