import numpy as np

from oslo.data.token_file import TokenFile, TokenWriter


def write(prefix, documents, vocabulary=1000):
    with TokenWriter(prefix, vocabulary) as writer:
        for ids in documents:
            writer.add(np.array(ids, np.int64), np.array([len(ids)]))
    return prefix


def read(prefix, mode="mmap"):
    file = TokenFile(prefix, mode)
    return [document(file, index) for index in range(len(file))]


def document(file, index):
    return file.read(int(file.edges[index]), int(file.edges[index + 1])).tolist()
