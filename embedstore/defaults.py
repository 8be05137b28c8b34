"""Default values of the public functions' parameters.

Function signatures, option dataclasses and the command line all take their defaults from here, so
this module imports nothing. Run names hash the evaluation, sweep and fine-tuning options, and
feature-set ids hash the context: changing such a value, or its type, renames what users stored.
"""

DEVICE = "auto"
SEED = 0

# Encoding. `extract` uses MODEL, CONTEXT_SECONDS and FORMAT only where the store has none.
MODEL = "wav2vec2-base"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # what the model name `text` means
CONTEXT_SECONDS = 30.0
FORMAT = "zarr"
LAYERS = "all"
POOLING = "mean"
PCM = "s16le,16000,1"
ERRATA = True
PICTURE_VALENCE = "positive,neutral,negative"

# Diarization and search.
SPEAKER_COUNT = 2
SPEAKER_MODEL = "resemblyzer"
NEIGHBOUR_COUNT = 5

# Evaluation.
SPLIT = "speaker"
SWEEP_FOLDS = 5
SMALL_STUDY_REPEATS = 3
BALANCE = True
AUGMENT = True
PERMUTATIONS = 0

# Fine-tuning.
FINETUNE_FOLDS = "6:2:2"
SCHEDULE = "head:20,full:2,head:20"
DEPTH = "transformer"
FINETUNE_HEAD = "weighted"
ENCODER_LEARNING_RATE = 3e-5
HEAD_LEARNING_RATE = 1e-3
BATCH_SIZE = 4
ACCUMULATION_STEPS = 2
WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
PATIENCE = 3
TIME_MASK_FRACTION = 0.05
DROPOUT = 0.0
LAYERDROP = 0.0

# Serving.
HOST = "127.0.0.1"
PORT = 8000
REVIEW_PORT = 0  # any free port
MAX_UPLOAD_MB = 512
MAX_UPLOAD_SECONDS = 3600
