"""Train a byte-level language model on Parquet text, sorted by length across all ranks.

    python pipelines/language_model.py
    torchrun --nproc-per-node 2 pipelines/language_model.py --data s3://bucket/texts --column text

With no --data it trains on the source of Python's standard library.
"""

from functools import partial

import job
import torch

import shardflow as sf
from shardflow.demo.corpus import tokenize, write_corpus
from shardflow.demo.model import ByteModel, train_step


def main() -> None:
    parser = job.options("language_model", __doc__, epochs=3, learning_rate=0.005)
    parser.add_argument("--column", default="text", help="the column of text (%(default)s)")
    parser.add_argument("--batch-tokens", type=int, default=4096, help="a rank's batch, with padding (%(default)s)")
    parser.add_argument("--width", type=int, default=128, help="of the model's hidden layer (%(default)s)")
    parser.add_argument("--modules", type=int, default=60, help="source files in the default data (%(default)s)")
    args = parser.parse_args()

    with job.join_ranks() as device:
        data = args.data or job.default_data(args, partial(write_corpus, modules=args.modules))
        batches = (
            sf.read_parquet(data, columns=[args.column])
            .sharding_filter()
            .flatmap(tokenize, args.column)
            # All ranks get like lengths in each step. `tokenize` is not random, so one sort serves all epochs.
            .global_sort("length", layout="interleaved", cache=True)
            .batch_by_tokens(args.batch_tokens, "length")
            .shuffle()
            .collate(pad=0)
        )
        torch.manual_seed(args.seed)
        job.train(ByteModel(args.width).to(device), batches, train_step, args)


if __name__ == "__main__":
    main()
