"""From results to findings, as data. `report` puts them into words."""
