package org.dmlc.mxnet;

/** The native methods of MXNet's Android class, opened up for the test. */
public final class Predictor {
  static {
    System.loadLibrary("mxnet_predict");
  }

  public static native long createPredictor(
      byte[] symbol, byte[] params, int devType, int devId, String[] keys, int[][] shapes) throws MxnetException;

  public static native void nativeForward(long handle, String key, float[] input) throws MxnetException;

  public static native float[] nativeGetOutput(long handle, int index) throws MxnetException;

  public static native void nativeFree(long handle) throws MxnetException;
}
