"""The fetcher: a child process that lists and reads URLs for the trainer.

obstore, its client for object stores, hangs in a forked process and can't be interrupted. In a
process of its own it spoils neither fork nor Ctrl-C, and never takes the trainer's GIL.

The trainer imports only `urls` and `messages`. The fetcher imports no other part of tokenfeed.
"""
