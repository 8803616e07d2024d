"""Recommends items: candidate sources, the pipeline that combines them, and a shop's rules.

`prepare`, which turns a log into ranking rows, is here too.
"""
