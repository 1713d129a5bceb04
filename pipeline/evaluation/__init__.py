"""Scoring, confidence intervals and calibration."""
