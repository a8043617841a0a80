"""python onnx_detect.py MODEL.onnx IMAGE"""

import sys

import cv2
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
boxes, scores, stds = session.run(['boxes', 'scores', 'stds'], {'image': cv2.imread(sys.argv[2])})
print(boxes[scores > 0.3], stds[scores > 0.3])
