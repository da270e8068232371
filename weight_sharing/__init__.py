"""Supernets that run one path at a time, trained supernets as inputs, and the usual baselines."""
