"""Environments made of plain functions, TRL's among them."""
