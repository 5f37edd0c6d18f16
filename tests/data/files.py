import numpy as np

from oslo.data.token_file import TokenFile, TokenWriter


def write(prefix, documents, vocabulary=1000):
    with TokenWriter(prefix, vocabulary) as writer:
        for document in documents:
            writer.add(np.array(document, np.int64), np.array([len(document)]))
    return prefix


def read(prefix, mode="mmap"):
    return [document.tolist() for document in TokenFile(prefix, mode)]
