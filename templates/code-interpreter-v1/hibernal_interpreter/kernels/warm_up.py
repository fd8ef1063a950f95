"""Does once, before the template's memory is kept, what would slow a sandbox's first table and plot."""

import gc
import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.core.getipython import get_ipython


def run() -> None:
    frame = pd.read_csv(io.StringIO("x,y\n1,2\n3,4")).assign(z=np.random.random(2))
    frame.plot(title="Warm")
    if (shell := get_ipython()) and shell.display_formatter:
        for value in (frame.describe(), plt.gcf()):
            shell.display_formatter.format(value)
    plt.close("all")
    gc.collect()
