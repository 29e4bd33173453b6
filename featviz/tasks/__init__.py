"""One module for each `task=` that stores results. Each turns an analysis into records."""
