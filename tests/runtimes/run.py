"""Run NAME.onnx on the images in NAME.npy, and print the logits: run.py RUNTIME NAME..."""

import json
import sys

import numpy as np


def in_onnxruntime(file, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    return onnxruntime.__version__, session.run(None, {"images": images})[0]


def in_opencv(file, images):
    import cv2

    net = cv2.dnn.readNetFromONNX(file)
    net.setInput(images)
    return cv2.__version__, net.forward()


if __name__ == "__main__":
    run, results = {"onnxruntime": in_onnxruntime, "opencv": in_opencv}[sys.argv[1]], {}
    for name in sys.argv[2:]:
        images = np.load(f"{name}.npy")
        version, batch = run(f"{name}.onnx", images)
        results[name] = [batch.tolist(), run(f"{name}.onnx", images[:1])[1].tolist()]
    print(json.dumps({"version": version, "logits": results}))
