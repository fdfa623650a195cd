# Learn a frozen teacher's distribution over each next token:
# alpha * temperature^2 * KL(teacher, student) + (1 - alpha) * cross-entropy.
_target_: baton.training.objectives.distill.Distill
teacher: null  # a run, a checkpoint, a Hugging Face folder or a Hub id, with the student's tokenizer
temperature: 1.0
alpha: 0.5
trust_code: false  # true runs the classes and the code that the teacher was trained with
