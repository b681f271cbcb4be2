package org.dmlc.mxnet;

public final class MxnetException extends Exception {
  public MxnetException(String message) {
    super(message);
  }
}
