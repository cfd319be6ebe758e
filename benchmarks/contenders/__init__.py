"""Each library's way to do each piece of work, one module a library.

A contender is a function from a `Job` to an iterator of batches. Importing its module and calling it are set-up;
only iterating is timed, so most are generators.
"""
