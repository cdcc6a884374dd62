"""The compile cache. It has three kinds of entry, and a build may find any without the others.

`graphs` keeps a module as the rewriting stages leave it, under the digest of its source from
`sources`. Its large constants are left out, and `weights` makes them again from the source's.
`code` keeps the object code of a module's kernels, under the digest of their TIR. `traces` keeps
what AOTAutograd makes of a graph of Dynamo's. `store` holds the files.
"""
