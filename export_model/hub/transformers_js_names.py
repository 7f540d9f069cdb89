"""The model types and processors that transformers.js has. tools/transformers_js.py writes this."""

VERSION = "4.3.2"
MODEL_TYPES = {
    "text-classification": """
        albert bart bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert mbart
        mobilebert modernbert mpnet neobert roberta roformer squeezebert xlm xlm-roberta
    """,
    "zero-shot-classification": """
        albert bart bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert mbart
        mobilebert modernbert mpnet neobert roberta roformer squeezebert xlm xlm-roberta
    """,
    "token-classification": """
        bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert modernbert mpnet
        neobert openai_privacy_filter roberta roformer xlm xlm-roberta
    """,
    "fill-mask": """
        albert bert camembert convbert deberta deberta-v2 distilbert electra esm eurobert mobilebert
        modernbert mpnet neobert roberta roformer squeezebert xlm xlm-roberta
    """,
    "question-answering": """
        albert bert camembert convbert deberta deberta-v2 distilbert electra mobilebert mpnet
        neobert roberta roformer squeezebert xlm xlm-roberta
    """,
    "image-classification": """
        beit convnext convnextv2 deit dinov2 dinov2_with_registers efficientnet fastvit hiera ijepa
        mobilenet_v1 mobilenet_v2 mobilenet_v3 mobilenet_v4 mobilevit mobilevitv2 pvt resnet
        segformer swin vit vit_msn
    """,
    "text-generation": """
        afmoe apertus arcee bloom codegen cohere cohere2 deepseek_v3 deepseek_v4 ernie4_5 exaone
        falcon falcon_h1 gemma gemma2 gemma3 gemma3_text gemma3n gemma4 glm glm_moe_dsa gpt2
        gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoehybrid helium hrm_text
        hunyuan_v1_dense jais lfm2 lfm2_moe lfm3 llama llama4_text mbart ministral ministral3
        mistral mistral4 mobilellm modernbert-decoder mpt nanochat nemotron_h olmo olmo2 olmo3
        olmo_hybrid openelm opt phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5
        qwen3_5_moe qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 solar_open
        stablelm starcoder2 trocr vaultgemma youtu zaya
    """,
    "text2text-generation": """
        bart blenderbot blenderbot-small longt5 m2m_100 marian mbart mt5 t5
    """,
    "automatic-speech-recognition": """
        cohere_asr lite-whisper moonshine speecht5 whisper
    """,
    "image-text-to-text": """
        florence2 gemma3 glm_ocr idefics3 lfm2_vl lfm3_vl lighton_ocr llava llava_onevision
        llava_qwen2 mistral3 moondream1 paligemma qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl
        qwen3_vl_moe smolvlm
    """,
}
"""For each task, the types that it runs with the graphs that we package."""
SEVERAL_GRAPHS = """
    bart blenderbot blenderbot-small cohere_asr dac edgetam florence2 glm_ocr granite_speech
    idefics3 lfm2_vl lfm3_vl lighton_ocr lite-whisper llava llava_onevision llava_qwen2 longt5
    m2m_100 marian mbart mimi mistral3 moondream1 moonshine mt5 multi_modality musicgen paligemma
    phi3_v sam sam2 sam3_tracker smolvlm snac speecht5 supertonic t5 ultravox vision-encoder-decoder
    voxtral voxtral_realtime whisper
"""
"""The types for which its `AutoModel` needs more than one graph. It runs any other."""
TOKEN_TYPE_TOKENIZERS = """
    AlbertTokenizer BertTokenizer ConvBertTokenizer DebertaTokenizer DebertaV2Tokenizer
    ElectraTokenizer HerbertTokenizer MobileBertTokenizer RoFormerTokenizer SqueezeBertTokenizer
    XLMTokenizer
"""
"""Those that return token_type_ids. For any other, it gives the model zeros."""
PROCESSORS = """
    ASTFeatureExtractor BeitFeatureExtractor BitImageProcessor CHMv2ImageProcessor
    CLIPFeatureExtractor CLIPImageProcessor ChatterboxFeatureExtractor ChineseCLIPFeatureExtractor
    ClapFeatureExtractor CohereAsrFeatureExtractor ConvNextFeatureExtractor ConvNextImageProcessor
    DINOv3ViTImageProcessor DPTFeatureExtractor DPTImageProcessor DacFeatureExtractor
    DeiTFeatureExtractor DeiTImageProcessor DetrFeatureExtractor DetrImageProcessor
    DonutFeatureExtractor DonutImageProcessor EfficientNetImageProcessor EncodecFeatureExtractor
    GLPNFeatureExtractor Gemma3ImageProcessor Gemma3nAudioFeatureExtractor
    Gemma4AudioFeatureExtractor Gemma4ImageProcessor Glm46VImageProcessor
    GraniteSpeechFeatureExtractor GroundingDinoImageProcessor Idefics3ImageProcessor
    ImageFeatureExtractor JinaCLIPImageProcessor Lfm2VlImageProcessor Lfm3VlImageProcessor
    LlavaOnevisionImageProcessor Mask2FormerImageProcessor MaskFormerFeatureExtractor
    MaskFormerImageProcessor MobileNetV1FeatureExtractor MobileNetV1ImageProcessor
    MobileNetV2FeatureExtractor MobileNetV2ImageProcessor MobileNetV3FeatureExtractor
    MobileNetV3ImageProcessor MobileNetV4FeatureExtractor MobileNetV4ImageProcessor
    MobileViTFeatureExtractor MobileViTImageProcessor MoonshineFeatureExtractor NougatImageProcessor
    OwlViTFeatureExtractor OwlViTImageProcessor Owlv2ImageProcessor ParakeetFeatureExtractor
    Phi3VImageProcessor PixtralImageProcessor PvtImageProcessor PyAnnoteFeatureExtractor
    Qwen2VLImageProcessor RTDetrImageProcessor Sam2ImageProcessor Sam3ImageProcessor
    SamImageProcessor SapiensFeatureExtractor SapiensImageProcessor SeamlessM4TFeatureExtractor
    SegformerFeatureExtractor SegformerImageProcessor SiglipImageProcessor SmolVLMImageProcessor
    SnacFeatureExtractor SpeechT5FeatureExtractor Swin2SRImageProcessor VLMImageProcessor
    ViTFeatureExtractor ViTImageProcessor VitMatteImageProcessor VitPoseImageProcessor
    VoxtralRealtimeFeatureExtractor Wav2Vec2FeatureExtractor WeSpeakerFeatureExtractor
    WhisperFeatureExtractor YolosFeatureExtractor YolosImageProcessor
"""
