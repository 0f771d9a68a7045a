"""The models and texts that several jobs use."""

CPU = ["CPUExecutionProvider"]
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it goes home for dinner."
TEXTS = [" ".join((SENTENCE.split() * 9)[i : i + 3 + 7 * i % 90]) for i in range(48)]
PAGE = [
    "Invoice 2041-A, issued on 12 March",
    "The quick brown fox jumps over the lazy dog.",
    "Total due: 1,284.50 EUR",
    "Payment is expected within thirty days of delivery.",
    "Thank you",
    "Questions? Call 555-0134 between 9:00 and 17:30.",
    "Warehouse 7, Harbour Road",
    "Goods remain our property until paid in full.",
]
