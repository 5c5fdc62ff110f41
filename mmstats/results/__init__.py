"""The labelled objects that users hold: views of a record, beside the rows if those are still there.

What needs the rows is computed when asked for. ``complete()`` gives the record with all of that filled in, so
that a result without its rows can still predict, test and print.
"""
