"""anyshape"""
