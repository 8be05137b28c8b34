"""The training behind `finetune`: a schedule of head and full phases for each fold."""
