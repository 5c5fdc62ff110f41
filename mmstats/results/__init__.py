"""The labelled objects that users hold.

A result is a frozen *record* of plain values and arrays, which holds no rows, beside an optional `Training`,
which does. What needs the rows is computed when asked for; ``complete()`` returns the record with all of it
filled in, so that a result without its rows can still predict, test and print.
"""
