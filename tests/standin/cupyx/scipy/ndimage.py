import cupy
import scipy.ndimage


def correlate(values, weights):
    return scipy.ndimage.correlate(values, weights).view(cupy.ndarray)
