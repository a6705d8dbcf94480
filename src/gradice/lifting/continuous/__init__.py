"""Discontinuities below continuous noise: finding them, and splitting, scoring or rejecting them."""
