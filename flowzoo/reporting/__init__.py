"""HTML reports, plots and metric tables."""
