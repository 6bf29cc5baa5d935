"""`tinsmith check`: whether Tinsmith computes the right numbers on this hardware, in this layout."""
