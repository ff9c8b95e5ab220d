"""The rules by which tt_ext 0.1.0 turned rows into tokens and labels, faults included.

A checkpoint knows its data by a digest, and a teacher cache finds a sample by its tokens and labels. Those that
0.1.0 stored need the very same tokens, so never correct anything here. Where the readers and the packing have
changed, they test `labels_version` themselves.
"""
