import gzip

from examples.train import DATA


def write_small_data_set(folder, images):
    """The first images of Fashion-MNIST, so that an epoch is a few steps."""
    folder.mkdir()
    for source in DATA.glob("*-ubyte.gz"):
        size = 16 + images * 28 * 28 if "images" in source.name else 8 + images
        with gzip.open(source) as file:
            (folder / source.name).write_bytes(gzip.compress(file.read(size), 1))
    return folder
