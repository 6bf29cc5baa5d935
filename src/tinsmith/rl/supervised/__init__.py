"""SFT and DPO, which learn from replies that are in the data."""
