"""Turns the inputs and outputs that a program pairs into state, and lets their updates happen in place."""
