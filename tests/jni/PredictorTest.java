import static org.dmlc.mxnet.Predictor.*;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import org.dmlc.mxnet.MxnetException;

/** Runs the Java functions on a desktop JVM: `make test-jni`. */
public final class PredictorTest {
  private static final byte[] SYMBOL =
      ("{'nodes':[{'op':'null','name':'data','inputs':[]},"
              + "{'op':'_mul_scalar','name':'twice','attrs':{'scalar':'2'},'inputs':[[0,0,0]]},"
              + "{'op':'Cast','name':'whole','attrs':{'dtype':'int32'},'inputs':[[1,0,0]]}],"
              + "'arg_nodes':[0],'heads':[[1,0,0],[2,0,0]]}")
          .replace('\'', '"')
          .getBytes(StandardCharsets.UTF_8);
  private static final String[] KEYS = {"data"};
  private static final int[][] SHAPES = {{1, 3}};

  private interface Call {
    void run() throws MxnetException;
  }

  private static void refused(String word, Call call) {
    try {
      call.run();
    } catch (MxnetException error) {
      if (error.getMessage().contains(word)) return;
      throw new AssertionError("the message lacks " + word, error);
    }
    throw new AssertionError("accepted, though it should name " + word);
  }

  private static void same(float[] got, float... expected) {
    if (!Arrays.equals(got, expected)) throw new AssertionError("got " + Arrays.toString(got));
  }

  public static void main(String[] arguments) throws MxnetException {
    long handle = createPredictor(SYMBOL, new byte[0], 1, 0, KEYS, SHAPES);
    refused("forward", () -> nativeGetOutput(handle, 0));
    refused("3 elements", () -> nativeForward(handle, "data", new float[2]));
    refused("input is null", () -> nativeForward(handle, "data", null));
    refused("key is null", () -> nativeForward(handle, null, new float[3]));
    nativeForward(handle, "data", new float[] {0.25f, -1, 3.75f});
    same(nativeGetOutput(handle, 0), 0.5f, -2, 7.5f);
    same(nativeGetOutput(handle, 1), 0, -2, 7);
    refused("no output 2", () -> nativeGetOutput(handle, 2));
    nativeFree(handle);
    refused("freed", () -> nativeGetOutput(handle, 0));

    refused("params is null", () -> createPredictor(SYMBOL, null, 1, 0, KEYS, SHAPES));
    refused("negative", () -> createPredictor(SYMBOL, new byte[0], 1, 0, KEYS, new int[][] {{-1}}));
    refused("symbol", () -> createPredictor(Arrays.copyOf(SYMBOL, 40), new byte[0], 1, 0, KEYS, SHAPES));
    System.out.println("the Java functions work");
  }
}
