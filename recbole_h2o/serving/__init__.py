"""Recommendations from a run or a bundle. Only reading a run imports RecBole."""
