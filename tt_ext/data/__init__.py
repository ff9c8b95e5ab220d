"""From the user's files to micro-batches. Start reading at prepare.py.

    rows         io/           Finds the files of a source and reads their rows.
    messages     chat/         Parses a row into a chat or a text, and encodes that as documents.
    tokens       tokenising    Encodes every row once, into a cached `store`. `corpus` joins several stores.
    validation   holdout       Holds out a fraction of the rows.
    epoch        unanswered    Keeps or drops the rows with no answer. `mixing` weights several data sets.
    packs        packing       Fills packs with whole documents; `corpus.PackedDataset` serves them.
    micro-batch  loader        Gives each rank its packs, and `batch` turns them into tensors.

A row is one record of the data. A document is one token sequence that attends only to itself. Most rows give
one document; a long text, or a chat whose template rewrites its history, gives several. Where the teacher reads
other tokens than the student, chat/teacher_view.py renders those, and each document carries them.

Beside that path, identity.py compares the data with that of a recorded run, torchtune_datasets.py reads data sets
that another component builds, and stock.py serves torchtune's own recipes.
"""

from tt_ext.data.chat.tokenizer import hf_tokenizer
from tt_ext.data.dataset import auto_dataset

__all__ = ["auto_dataset", "hf_tokenizer"]
